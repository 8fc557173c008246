"""Build scripts. They ship in the source package, not in the wheel."""
