"""Files to lines, pairs and sentences, and what can be seen wrong with them."""
