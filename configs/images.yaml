# Real pictures as inputs. A pixel, from 0 to 255, becomes (pixel - mean) / scale.
models:
  - name: resized              # height and width are fixed, so each picture is resized
    torchvision: resnet18
    inputs:
      input:
        images: images
        mean: [123.675, 116.28, 103.53]
        scale: [58.395, 57.12, 57.375]
  - name: own-sizes            # height and width are free, so there is a figure for each size
    python: ../export/models.py:convnet
    inputs:
      image: {shape: [batch, 3, height, width], images: images, scale: 255}
targets: [torch-cpu, ort-cpu, openvino-cpu]
