"""One module for each verb. The public names are those of the `rayapp` package itself."""
