"""dpucoll beside its peers, interleaved in one run."""
