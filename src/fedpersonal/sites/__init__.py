"""A fit among sites that keep their own files: `host`, `join`, and their rehearsal."""
