# A whole copy of everything on each GPU.
strategy: ddp
