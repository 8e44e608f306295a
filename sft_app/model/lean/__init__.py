"""Stand-ins for parts of a decoder layer: the same function, with fewer passes over memory and less of it kept."""
