"""The network of a declarative model: an encoder for each input, a combiner, a decoder for each output."""
