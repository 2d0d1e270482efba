"""The unrolled network, its algorithms and projectors, and the backends that execute them."""
