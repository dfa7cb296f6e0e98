"""What the user asked for: settings, config files, and what a resumed run keeps."""
