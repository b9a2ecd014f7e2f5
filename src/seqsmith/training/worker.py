"""The program that the first process of a run starts the others with."""

from seqsmith.training.run import follow

if __name__ == "__main__":
    follow()
