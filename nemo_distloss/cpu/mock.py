"""Mock data for NeMo's embedding recipes, which have none."""

import torch
from nemo.collections.common.tokenizers import TokenizerSpec
from nemo.collections.llm import BERTMockDataModule
from nemo.lightning import io
from torch import Tensor
from torch.utils.data import Dataset

from nemo_distloss._storable import storable


class _Triplets(Dataset[Tensor]):
    """A sample is the rows of a query, its positive and its negatives. The positive has half of the query's tokens."""

    def __init__(self, indices: range, rows: int, length: int, vocab_size: int) -> None:
        self.indices = indices
        self.shape = rows, length
        self.vocab_size = vocab_size

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Tensor:
        ids = torch.randint(self.vocab_size, self.shape, generator=torch.Generator().manual_seed(self.indices[index]))
        ids[1, ::2] = ids[0, ::2]
        return ids

    @staticmethod
    def collate_fn(samples: list[Tensor]) -> dict[str, Tensor]:
        ids = torch.cat(samples)
        return {"input_ids": ids, "token_type_ids": torch.zeros_like(ids), "attention_mask": torch.ones_like(ids)}


@storable
class MockTriplets(BERTMockDataModule, io.IOMixin):
    """Random tokens, in batches like those of NeMo's ``SpecterDataModule``."""

    def __init__(
        self,
        tokenizer: TokenizerSpec,
        seq_length: int = 512,
        micro_batch_size: int = 4,
        global_batch_size: int = 32,
        num_hard_negatives: int = 1,
    ) -> None:
        super().__init__(seq_length, tokenizer, micro_batch_size, global_batch_size, num_workers=0, pin_memory=False)
        self.num_hard_negatives = num_hard_negatives

    def setup(self, stage: str = "") -> None:
        self._train_ds, self._validation_ds, self._test_ds = (
            _Triplets(range(first, 30_000, 3), 2 + self.num_hard_negatives, self.seq_length, self.tokenizer.vocab_size)
            for first in range(3)
        )
