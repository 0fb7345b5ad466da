"""Reports: self-contained HTML pages with charts and audio, and tables as text."""
