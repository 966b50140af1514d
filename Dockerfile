FROM python:3.11-slim

WORKDIR /src
COPY . .
RUN pip install --no-cache-dir --constraint constraints.txt '.[s3]' \
    && useradd --create-home --uid 1000 phisweep \
    && install -d -o phisweep /data/artifacts /data/models \
    && install -d -o phisweep -m 700 /home/phisweep/.phisweep

USER phisweep
WORKDIR /home/phisweep
ENV PHISWEEP_ARTIFACT_URL=/data/artifacts HF_HOME=/data/models
EXPOSE 8000
ENTRYPOINT ["phisweep"]
# A container's terminal is also its log.
CMD ["serve", "--host", "0.0.0.0", "--no-print-token"]
