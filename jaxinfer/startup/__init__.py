"""From a model's name and the user's options to a loaded runner. No request passes through here."""
