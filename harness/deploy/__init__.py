"""Write the deployment folder of `pick --out`."""
