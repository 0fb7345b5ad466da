"""Self-contained HTML pages: tables, charts and audio."""
