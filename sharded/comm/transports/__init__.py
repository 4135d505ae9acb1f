"""The ways in which bytes reach other ranks."""
