"""The `arm-plugin` command: parse arguments, call one function, print."""
