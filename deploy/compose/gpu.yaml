# Laid over compose.yaml, this runs the CUDA image on one GPU.
services:
  hornbeam:
    build:
      target: cuda
    image: hornbeam:cuda
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]
