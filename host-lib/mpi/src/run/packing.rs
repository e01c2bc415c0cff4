//! A contiguous copy of pieces that the agent cannot use where they lie. The host MPI makes it, since it
//! knows its datatypes and, if it takes them, a GPU's addresses. With `DPUCOLL_CUDA=1`, the driver copies a
//! GPU's contiguous pieces.
#![allow(unsafe_code)]

use crate::call::arguments::Piece;
use crate::call::datatypes;
use crate::call::elements::Pair;
use crate::host::{ABI, Code, SUCCESS, Word, array, out};
use crate::job::JOB;
use dpucoll::{Result, Session};
use dpucoll_common::{ensure, error, lock};
use std::ops::DerefMut;
use std::sync::Mutex;

/// Up to this size, library buffers are pooled. Above it, each would be a file of its own.
const POOLED_BYTES: usize = 1 << 20;
const MOST: u64 = i32::MAX as u64;
/// On the private communicator.
pub const COPYING_TAG: usize = 1;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Direction {
    Pack,
    Unpack,
}

/// A datatype of ours.
struct Datatype(Word);

impl Datatype {
    fn of(blocks: &[(i32, i64, Word)]) -> Self {
        let (mut counts, (mut places, types)): (Vec<_>, (Vec<_>, Vec<_>)) =
            blocks.iter().map(|(count, place, datatype)| (*count, (*place, *datatype))).unzip();
        let (mut types, mut made) = (ABI.handles(&types), 0);
        match blocks {
            // A struct's extent may be padded.
            [(.., only)] => host!(
                "Type_create_hindexed",
                1,
                array(&mut counts),
                array(&mut places),
                *only,
                out(&mut made)
            ),
            _ => host!(
                "Type_create_struct",
                blocks.len(),
                array(&mut counts),
                array(&mut places),
                array(&mut types),
                out(&mut made)
            ),
        };
        host!("Type_commit", out(&mut made));
        Self(made)
    }

    /// Any number of bytes, as one element.
    fn bytes(bytes: u64) -> Self {
        let (part, rest) = (Self::of(&[(1 << 30, 0, ABI.byte)]), bytes % (1 << 30));
        Self::of(&[
            ((bytes >> 30) as i32, 0, part.0),
            (rest as i32, (bytes - rest) as i64, ABI.byte),
        ])
    }
}

impl Drop for Datatype {
    fn drop(&mut self) {
        host!("Type_free", out(&mut self.0));
    }
}

pub struct Packed {
    memory: Box<dyn DerefMut<Target = [u8]> + Send>,
    /// With datatypes of our own, because the program may free its own while the operation runs.
    pieces: Vec<Piece>,
    _datatypes: Vec<Datatype>,
    pair: Option<Pair>,
    pub is_host_memory: bool,
}

impl Packed {
    pub fn new(
        session: &Session,
        pieces: &[Piece],
        bytes: usize,
        pair: Option<Pair>,
        is_host_memory: bool,
    ) -> Result<Self> {
        let no_room =
            |()| error!(LimitReached, "cannot allocate {bytes} bytes to pack a buffer in");
        let memory: Box<dyn DerefMut<Target = [u8]> + Send> =
            match (bytes <= POOLED_BYTES).then(|| session.alloc::<u8>(bytes)) {
                Some(Ok(buffer)) => Box::new(buffer),
                _ => Box::new(bytemuck::try_zeroed_vec::<u8>(bytes).map_err(no_room)?),
            };
        let (mut own, mut datatypes, mut last) = (Vec::new(), Vec::<Datatype>::new(), None);
        for piece in pieces.iter().filter(|piece| piece.bytes > 0) {
            // MPICH refuses to pack from MPI_BOTTOM, so the address moves up and the type down.
            let shift = if piece.address == 0 { 64 } else { 0 };
            if last.replace((piece.datatype, shift)) != Some((piece.datatype, shift)) {
                datatypes.push(Datatype::of(&[(1, -shift, piece.datatype)]));
            }
            let datatype = datatypes.last().map_or(0, |datatype| datatype.0);
            let step = datatypes::extent(piece.datatype);
            // In runs whose sizes fit an `int`, unless one element's does not.
            let each = piece.bytes / piece.count;
            let most = (MOST / each).max(1);
            let most = if datatypes::extent(datatype) == step { most } else { 1 };
            own.extend((0..piece.count).step_by(most as usize).map(|done| {
                let (count, offset) =
                    (most.min(piece.count - done), (done as i64).wrapping_mul(step) + shift);
                Piece {
                    address: piece.address.wrapping_add_signed(offset as isize),
                    count,
                    datatype,
                    bytes: count * each,
                }
            }));
        }
        Ok(Self { memory, pieces: own, _datatypes: datatypes, pair, is_host_memory })
    }

    pub fn start(&mut self) -> Word {
        array(&mut self.memory)
    }

    pub fn pack(&mut self) -> Result<()> {
        self.copy(Direction::Pack)?;
        self.pair.iter().for_each(|pair| pair.widen(&mut self.memory));
        Ok(())
    }

    pub fn unpack(&mut self) -> Result<()> {
        self.pair.iter().for_each(|pair| pair.narrow(&mut self.memory));
        self.copy(Direction::Unpack)
    }

    fn copy(&mut self, direction: Direction) -> Result<()> {
        let mut ours = self.start();
        for piece @ &Piece { address, count, datatype, bytes } in &self.pieces {
            let by_driver = (!self.is_host_memory).then(|| copy_with_cuda(piece, ours, direction));
            let is_copied = by_driver.flatten().transpose()?.is_some();
            let code = match direction {
                _ if is_copied => SUCCESS,
                _ if bytes > MOST || !self.is_host_memory => send_to_self(piece, ours, direction),
                Direction::Pack => {
                    host!("Pack", address, count, datatype, ours, bytes, out(&mut 0i32), ABI.own)
                }
                Direction::Unpack => {
                    host!("Unpack", ours, bytes, out(&mut 0i32), address, count, datatype, ABI.own)
                }
            };
            ensure!(code == SUCCESS, InvalidArgument, "MPI cannot pack the datatype");
            ours += bytes as usize;
        }
        Ok(())
    }
}

fn copy_with_cuda(piece: &Piece, ours: Word, direction: Direction) -> Option<Result<()>> {
    let offset = datatypes::run(piece.datatype, piece.count)?;
    let theirs = piece.address.wrapping_add_signed(offset as isize);
    let [to, from] = if direction == Direction::Pack { [ours, theirs] } else { [theirs, ours] };
    // SAFETY: MPI has the program's buffer hold the piece, and ours was made for it.
    unsafe { dpucoll::device::copy_with_cuda(to, from, piece.bytes as usize, theirs) }
}

/// A message has no limit of size, and may be to or from a device.
fn send_to_self(piece: &Piece, ours: Word, direction: Direction) -> Code {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let (_turn, bytes) = (lock(&ONE_AT_A_TIME), Datatype::bytes(piece.bytes));
    let mut ends = [(piece.address, piece.count, piece.datatype), (ours, 1, bytes.0)];
    ends.rotate_left((direction == Direction::Unpack).into());
    let ([from, to], private) = (ends, JOB.get().map_or(ABI.own, |job| job.private));
    host!(
        "Sendrecv",
        from.0,
        from.1,
        from.2,
        0,
        COPYING_TAG,
        to.0,
        to.1,
        to.2,
        0,
        COPYING_TAG,
        private,
        ABI.no_status
    )
}
