"""The network of a tabular model: an encoder for each input, a combiner, a decoder for each output."""
