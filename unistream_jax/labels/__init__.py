"""Word times from a recogniser's output."""
