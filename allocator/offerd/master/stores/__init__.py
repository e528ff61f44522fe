"""Where the state is kept, and who leads. `base.Store` is the contract."""
