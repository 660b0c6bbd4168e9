"""What a project does with a module's attributes, and what changing them could break."""
