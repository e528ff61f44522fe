"""The SDK. Its public names are exported by `offerd` itself."""
