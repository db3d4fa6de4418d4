"""Other tools' command lines, as thin layers over rayapp."""
