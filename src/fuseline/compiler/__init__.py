"""From a captured model to running kernels: frontend, plan, cpu."""
