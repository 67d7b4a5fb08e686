"""The paper recipe beside Faster R-CNN, on fused chests: `python -m benchmarks.chest ../shared/bs80k runs/chest`.

Faster R-CNN gets the same chests and as much CPU time. Its backbone is the first two stages of an ImageNet ResNet-18,
downloaded from huggingface.co: from random weights it learns too little in minutes.
"""

import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
import typer
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torchvision.models import resnet18
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead

from pipeline.inference.bundle import SHIPPED_BUNDLE
from pipeline.inference.model import Model
from pipeline.scan import Box
from training.data.bs80k import read_cases
from training.detector.samples import draw_weighted
from training.evaluation.calibration import UNCALIBRATED_THRESHOLDS
from training.evaluation.metrics import DetectionMetrics
from training.evaluation.thresholds import OperatingPoint
from training.recipes.chest import Chest, fuse_views, make_chest_outcome
from training.recipes.context import TrainingContext
from training.recipes.examples import Example, ExampleSource, focus_on_spots
from training.recipes.from_scratch import train_from_scratch
from training.recipes.paper import PaperRecipe, augment_chest
from training.recipes.trainer import limit_threads

RECIPE = PaperRecipe()


def build_faster_rcnn():
    resnet = resnet18()
    resnet.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    backbone = torch.nn.Sequential(*list(resnet.children())[:6])
    backbone.out_channels = 128
    return FasterRCNN(
        backbone,
        min_size=256,
        max_size=256,
        image_mean=[0.57] * 3,
        image_std=[0.5] * 3,
        rpn_anchor_generator=AnchorGenerator(((12, 20, 32),), ((1.0,),)),
        rpn_pre_nms_top_n_train=300,
        rpn_post_nms_top_n_train=64,
        rpn_post_nms_top_n_test=64,
        box_head=TwoMLPHead(128 * 49, 128),
        box_predictor=FastRCNNPredictor(128, 2),
        box_batch_size_per_image=32,
        box_nms_thresh=0.15,
        box_score_thresh=0.01,
    )


def train_faster_rcnn(scans, cpu_seconds, seed):
    torch.manual_seed(seed)
    network, random = build_faster_rcnn().train(), np.random.default_rng(seed)
    optimiser = torch.optim.AdamW(network.parameters(), weight_decay=0.05)
    examples = [Example(scan, scan.annotations.labels) for scan in scans]
    sources = [ExampleSource(3, focus_on_spots(examples, lambda spot: spot.metastasis > 0)), ExampleSource(2, examples)]
    start_time = time.process_time()
    while (progress := (time.process_time() - start_time) / cpu_seconds) < 1:
        images, targets = [], []
        for example in draw_weighted(sources, 4, random):
            image, spots = augment_chest(example, random)
            boxes = torch.tensor([spot.box for spot in spots if spot.metastasis]).reshape(-1, 4)
            images.append(torch.from_numpy(image))
            targets.append({"boxes": boxes, "labels": torch.ones(len(boxes), dtype=torch.int64)})
        sum(network(images, targets).values()).backward()
        optimiser.param_groups[0]["lr"] = 1e-3 * min(20 * progress + 0.01, 1, (1 - progress) / 0.7)
        optimiser.step()
        optimiser.zero_grad()
    return network.eval()


@torch.no_grad()
def score_faster_rcnn(case, network, model):
    chest = Chest.from_scan(case.read(), model)
    (output,) = network([torch.from_numpy(fuse_views(chest.greys))])
    boxes = (Box(*corners) for corners in output["boxes"].tolist())
    return make_chest_outcome(case, chest, list(zip(boxes, output["scores"].tolist(), strict=True)), threshold=0.5)


def print_figures(name, cases, score_case):
    """Print the figures at the threshold that gives the best lesion F1 on these same patients."""
    metrics = DetectionMetrics(list(map(score_case, cases)))

    def compute_f1(threshold):
        return 2 / (1 / metrics.get_lesion_sensitivity(threshold) + 1 / metrics.get_lesion_precision(threshold))

    threshold = max(metrics.lesion_scores[metrics.lesion_scores > 0], key=compute_f1, default=1)
    point = OperatingPoint(threshold, metrics.get_confusion_matrix(threshold))
    print(
        f"{name}: {len(metrics.lesion_scores)} lesions, sensitivity {metrics.get_lesion_sensitivity(threshold):.2f}, "
        f"precision {metrics.get_lesion_precision(threshold):.2f}; patient sensitivity {point.sensitivity.value:.2f}, "
        f"specificity {point.specificity.value:.2f}; AP {metrics.get_average_precision():.2f}",
        flush=True,
    )


def main(data_directory: Path, work_directory: Path, seeds: int = 2, first_seed: int = 0, steps: int = 600):
    limit_threads()
    cases = read_cases(data_directory)
    training_cases = [case for case in cases if case.split == "train" and len(case.labels) == 2]
    validation_cases = [case for case in cases if case.split == "validation"]
    for seed in range(first_seed, first_seed + seeds):
        directory = work_directory / f"{steps}-steps-seed-{seed}"
        context = TrainingContext(parent=SHIPPED_BUNDLE, directory=directory, max_steps=steps, seed=seed)
        scans = RECIPE.prepare_scans(context, "Reading", training_cases, context.parent_model, time_fraction=1)
        start_time = time.process_time()
        network, _ = train_from_scratch(context, RECIPE, training_cases)
        cpu_seconds = time.process_time() - start_time
        model = Model(RECIPE.write_bundle(context, "model", network, UNCALIBRATED_THRESHOLDS).directory)
        name = f"paper recipe, seed {seed}, {cpu_seconds:.0f} core-seconds"
        print_figures(name, validation_cases, partial(RECIPE.score_case, model=model))
        network = train_faster_rcnn(scans, cpu_seconds, seed)
        print_figures(
            f"Faster R-CNN, seed {seed}", validation_cases, partial(score_faster_rcnn, network=network, model=model)
        )


if __name__ == "__main__":
    typer.run(main)
