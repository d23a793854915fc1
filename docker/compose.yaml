# An MLflow server, and rcal on this machine's GPUs. The project's root is the working folder.
#
#     docker compose -f docker/compose.yaml run --rm rcal demo
name: rcal

# Each service gets a tag of its own: two builds of one tag can collide.
x-image: &image
  build: {context: .., dockerfile: docker/Dockerfile}

services:
  mlflow:
    <<: *image
    entrypoint: [mlflow, server]
    command:
      - --host=0.0.0.0
      - --allowed-hosts=mlflow:5000,localhost:5000,127.0.0.1:5000
      - --backend-store-uri=sqlite:////mlflow/mlflow.db
      - --artifacts-destination=/mlflow/artifacts
    environment:
      MLFLOW_DISABLE_TELEMETRY: "true"
    ports: ["127.0.0.1:5000:5000"]
    volumes: ["mlflow:/mlflow"]

  rcal:
    <<: *image
    depends_on: [mlflow]
    environment:
      MLFLOW_TRACKING_URI: http://mlflow:5000
    volumes: ["..:/workspace"]
    # Workers hand batches over in shared memory, and a stop signal needs time to save.
    shm_size: 16gb
    stop_grace_period: 4m
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

volumes:
  mlflow:
