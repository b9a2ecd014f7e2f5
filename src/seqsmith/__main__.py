from seqsmith.cli.main import main

main()
