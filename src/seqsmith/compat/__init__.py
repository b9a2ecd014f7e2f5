"""The commands of Marian, Eole, the BART script and ColossalAI, turned into our settings and functions."""
