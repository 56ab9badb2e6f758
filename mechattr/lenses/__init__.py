"""Reading a hidden state in words: lenses, Patchscopes and BALOR."""
