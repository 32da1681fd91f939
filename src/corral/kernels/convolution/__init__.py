"""CNNs on the CPU. Each pass of each layer is one matrix product, which reads the patches where they lie."""
