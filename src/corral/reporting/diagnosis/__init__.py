"""Says why a run did not learn: the evidence, the rules that read it, and the verdict that they give."""
