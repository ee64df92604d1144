"""Other libraries' arrays. A library's module is imported when one of its arrays first arrives."""
