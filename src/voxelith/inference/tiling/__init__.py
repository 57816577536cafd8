"""Work that is larger than memory: exact tiles, stages through scratch files, sliding windows and clusters."""
