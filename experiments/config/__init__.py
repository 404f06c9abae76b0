"""What a user can ask for: every option, declared once. Importing it loads nothing heavy."""
