"""Code in and results out: the bundles that jobs ship, and the files that tasks leave."""
