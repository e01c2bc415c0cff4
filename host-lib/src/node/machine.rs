//! All that the engine's protocol does to the world. The segment, loom and the simulator each provide it.

use dpucoll_reduce::FloatModes;

/// The segment's words, by their offsets in bytes. Loads acquire, stores release, and the rest do both.
pub trait Words {
    fn load(&self, at: usize) -> u64;
    fn store(&self, at: usize, value: u64);
    /// Stores what `change` gives, if anything, in one step with the load. Returns what was there.
    fn update(&self, at: usize, change: impl FnMut(u64) -> Option<u64>) -> Result<u64, u64>;
    /// Of two ranks that each store, fence and load, one sees the other's store.
    fn fence(&self);
}

/// An offset in bytes. In place, the input is the output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Location {
    Input(usize),
    Output(usize),
    Segment(usize),
}

pub trait Machine: Words {
    fn copy(&self, from: Location, to: Location, bytes: usize);
    /// Combines the operands in order.
    fn reduce(
        &self,
        from: impl Iterator<Item = Location>,
        to: &[Location],
        bytes: usize,
        modes: FloatModes,
    );
    /// A hint that these bytes of the segment will be read.
    fn prefetch(&self, _at: usize, _bytes: usize) {}
    /// What another rank needs to pull from this one's input.
    fn address_of_input(&self, offset: usize) -> u64;
    /// Has the kernel copy from another rank's memory to the output. Returns false if it refuses.
    fn pull(&self, rank: u32, address: u64, offset: usize, bytes: usize) -> bool;
}
