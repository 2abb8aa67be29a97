"""Problems: immutable pytrees that know their risk."""
