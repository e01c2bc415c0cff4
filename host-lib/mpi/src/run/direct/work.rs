//! A call's chunks. A rank starts on its own part, whose results it will read, and then helps with the others.

use super::mailbox::Round;
use super::offer::{CHUNK_BYTES, INPUT, OUTPUT, Offer};
use super::peers;
use dpucoll::Result;
use dpucoll_common::ensure;
use dpucoll_common::memory::Window;
use dpucoll_reduce::Kernel;
use smallvec::SmallVec;

const STREAMED_BYTES: usize = 4 << 20;

pub struct Work<'a> {
    round: &'a Round<'a>,
    offer: &'a Offer,
    /// By rank, its input and its output.
    buffers: SmallVec<[[Window; 2]; 4]>,
    has_new_mappings: bool,
    /// The results are too large to stay in the cache.
    streams: bool,
}

impl<'a> Work<'a> {
    /// `None` if this rank cannot map every buffer.
    pub fn new(round: &'a Round<'a>, offer: &'a Offer) -> Option<Self> {
        let (mut buffers, mut has_new_mappings) = (SmallVec::<[[Window; 2]; 4]>::new(), false);
        for rank in round.ranks() {
            let [input, output] =
                [INPUT, OUTPUT].map(|side| peers::map(round.slot, rank, round.place(rank, side)));
            let (input, output) = (input?, output?);
            has_new_mappings |= input.1 || output.1;
            buffers.push([input.0, output.0]);
        }
        let streams = buffers.iter().any(|[_, output]| output.len() >= STREAMED_BYTES);
        Some(Self { round, offer, buffers, has_new_mappings, streams })
    }

    /// Returns once no chunk is left to take. It fails if this rank was sent other sizes than it expects.
    pub fn run(self) -> Result<()> {
        let Round { rank, .. } = *self.round;
        let size = self.buffers.len();
        let misfit = |source: &usize| {
            self.round.block(*source, INPUT, rank).len() != self.offer.blocks[*source][OUTPUT].len()
        };
        // What was read counts only if the call was still running afterwards.
        let misfit = (0..size)
            .find(misfit)
            .filter(|_| self.offer.kernel.is_none() && self.round.have_all_arrived());
        for part in (rank..size).chain(0..rank) {
            while let Some(chunk) = self.round.take_chunk(part) {
                match self.offer.kernel {
                    Some(kernel) => self.reduce(kernel, part, chunk),
                    None => self.copy(part, chunk),
                }
                self.round.finish_chunk(part);
            }
        }
        ensure!(
            misfit.is_none(),
            Mismatch,
            "rank {} sends another size than rank {rank} receives",
            misfit.unwrap_or(0)
        );
        Ok(())
    }

    fn chunk(&self, (rank, side, peer): (usize, usize, usize), chunk: usize) -> Window {
        let block = self.round.block(rank, side, peer);
        self.buffers[rank][side]
            .part(block.start, block.len())
            .part(chunk * CHUNK_BYTES, CHUNK_BYTES)
    }

    fn apply(&self, kernel: Kernel, inputs: &[Window], outputs: &[Window]) {
        outputs.iter().filter(|_| self.has_new_mappings).for_each(Window::populate);
        let is_in_place = outputs
            .iter()
            .any(|output| inputs.iter().any(|input| input.as_ptr() == output.as_ptr()));
        kernel.apply(inputs, outputs, if self.streams && !is_in_place { outputs.len() } else { 0 });
    }

    fn reduce(&self, kernel: Kernel, part: usize, chunk: usize) {
        let of = |side| self.round.ranks().map(move |rank| self.chunk((rank, side, part), chunk));
        let inputs: SmallVec<[_; 8]> = of(INPUT).collect();
        let outputs: SmallVec<[_; 8]> = of(OUTPUT).filter(|output| !output.is_empty()).collect();
        self.apply(kernel, &inputs, &outputs);
    }

    fn copy(&self, target: usize, mut chunk: usize) {
        for source in (target..self.buffers.len()).chain(0..target) {
            let chunks = self.round.block(target, OUTPUT, source).len().div_ceil(CHUNK_BYTES);
            if chunk < chunks {
                let [from, to] = [(source, INPUT, target), (target, OUTPUT, source)]
                    .map(|end| self.chunk(end, chunk));
                if self.streams || self.has_new_mappings {
                    return self.apply(Kernel::copy(), &[from], &[to]);
                }
                return to.copy_from(&from);
            }
            chunk -= chunks;
        }
    }
}
