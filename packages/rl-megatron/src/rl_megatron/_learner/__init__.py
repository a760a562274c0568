"""One sharded network and its optimizer, which know nothing of rewards."""
