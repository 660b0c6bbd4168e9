"""`verify --repair`: runs, learns, patches in memory and runs again."""
