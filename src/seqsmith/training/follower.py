"""The program that the first process of a run starts the others with."""

from seqsmith.training.start import follow

if __name__ == "__main__":
    follow()
