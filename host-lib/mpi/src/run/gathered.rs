//! A small allreduce as an allgather, whose blocks each rank adds up as it collects the result.
//!
//! That is how the program's own op is applied, in rank order and by the host MPI. And on a quick network it lets a
//! posted sum travel over the host MPI, and still have the bits that the agent would give it.
#![allow(unsafe_code)]

use super::sums::Adder;
use super::valid_call::Call;
use super::waiting::POLLS_BETWEEN_YIELDS;
use crate::call::Form;
use crate::host::held::{Handle, Held};
use crate::host::{ABI, Code, SUCCESS, Word, array, out};
use crate::job::Agent;
use crate::job::communicators::Communicator;
use crate::job::tiers::Members;
use dpucoll::raw::Operation;
use dpucoll::{Buffer, Collective, DataType, Result};
use dpucoll_common::rounds::Rounds;
use dpucoll_common::{ensure, error};
use dpucoll_reduce::FloatModes;
use smallvec::SmallVec;
use std::ptr::with_exposed_provenance_mut as pointer;
use std::time::{Duration, Instant};

enum Combining {
    /// With the modes that it was posted in.
    Ours(Adder, FloatModes),
    Programs {
        op: Word,
        datatype: Word,
        count: u64,
        _held: [Held; 2],
    },
}

pub struct Gathered {
    /// Each rank's input, and then this rank's again: Intel MPI's persistent allgather goes wrong in place.
    blocks: Buffer<u8>,
    /// The call's, which the caller has made contiguous and keeps.
    input: Word,
    output: Word,
    bytes: usize,
    combining: Combining,
}

impl Gathered {
    /// `allreduce` is the call as the agent would have run it.
    pub fn new(agent: &Agent, call: &Call<'_>, allreduce: &Operation) -> Result<Self> {
        let (rank, size) = (call.communicator.rank, call.communicator.size());
        let (own, _, [input, output]) = allreduce.interpret(rank, size)?;
        let unknown = || error!(InvalidArgument, "the call has no op that can be applied");
        let combining = if call.has_user_op {
            let piece = call.pieces.iter().flatten().next().ok_or_else(unknown)?;
            let (op, datatype) = (ABI.handle(call.arguments.op), ABI.handle(piece.datatype));
            let _held = [Handle::Op(op), Handle::Datatype(datatype)].map(Held::new);
            Combining::Programs { op, datatype, count: piece.count, _held }
        } else {
            Combining::Ours(
                Adder::new(own.dtype, own.op, size).ok_or_else(unknown)?,
                FloatModes::current(),
            )
        };
        let bytes = own.count as usize * own.dtype.size();
        let blocks = agent.session.alloc(bytes * (size as usize + 1))?;
        Ok(Self {
            blocks,
            input: if own.in_place { output } else { input },
            output,
            bytes,
            combining,
        })
    }

    /// Where this rank's input is sent from, and where all ranks' arrive.
    fn buffers(&mut self) -> [Word; 2] {
        let start = array(&mut self.blocks);
        [start + self.blocks.len() - self.bytes, start]
    }

    /// For the agent.
    pub fn allgather(&mut self, is_timed: bool) -> Operation {
        let [own, all] = self.buffers();
        Operation::new(Collective::allgather().timed(is_timed), DataType::U8)
            .input(pointer(own), self.bytes)
            .output(pointer(all), own - all)
    }

    pub fn take_input(&mut self) {
        let [own, _] = self.buffers();
        // SAFETY: the call's input holds this much, and so does the last block.
        unsafe { pointer::<u8>(own).copy_from(pointer(self.input), self.bytes) };
    }

    pub fn give_result(&mut self, communicator: &Communicator) -> Result<()> {
        let (blocks, bytes, size) = (&mut self.blocks, self.bytes, communicator.size() as usize);
        let result = match &self.combining {
            Combining::Ours(adder, modes) => {
                let add = |first: usize, second: usize| {
                    adder.add(blocks, first * bytes..(first + 1) * bytes, second * bytes);
                    first
                };
                modes.apply_to(|| in_agents_order(&communicator.members, add))
            }
            &Combining::Programs { op, datatype, count, .. } => {
                for next in (1..size).map(|rank| array(blocks) + rank * bytes) {
                    let code = host!("Reduce_local", next - bytes, next, count, datatype, op);
                    ensure!(code == SUCCESS, InvalidArgument, "MPI cannot apply the op");
                }
                size - 1
            }
        };
        let result = &self.blocks[result * bytes..][..bytes];
        // SAFETY: the call's output holds this much.
        unsafe { result.as_ptr().copy_to(pointer(self.output), bytes) };
        Ok(())
    }
}

/// Each node's ranks in turn, and then the nodes' tree. `add` gives the rank whose block has the sum.
fn in_agents_order(members: &Members, mut add: impl FnMut(usize, usize) -> usize) -> usize {
    let leaders: SmallVec<[_; 8]> = members.leaders.iter().map(|leader| *leader as usize).collect();
    for (rank, node) in members.nodes.iter().enumerate() {
        if rank != leaders[*node as usize] {
            add(leaders[*node as usize], rank);
        }
    }
    let tree = Rounds::whole(leaders.len() as u32);
    tree.fold(0, (0..).zip(leaders), |first, second, _| add(first, second)).unwrap_or(0)
}

/// The allgather as the host MPI runs it.
pub struct OverHost {
    form: Form,
    /// Set from its start, or for a persistent one from when it is made.
    request: Option<Word>,
    outcome: Option<Code>,
}

impl OverHost {
    pub fn new(gathered: &mut Gathered, communicator: Word, form: Form) -> Result<Self> {
        let ([own, blocks], bytes, mut request) = (gathered.buffers(), gathered.bytes, None);
        if let Form::Persistent(_) = form {
            let (byte, place) = (ABI.byte, out(request.insert(0)));
            let code = host!(
                "Allgather_init",
                own,
                bytes,
                byte,
                blocks,
                bytes,
                byte,
                communicator,
                ABI.no_info,
                place
            );
            ensure!(code == SUCCESS, System, "MPI cannot make a persistent allgather");
        }
        Ok(Self { form, request, outcome: None })
    }

    pub fn start(&mut self, gathered: &mut Gathered, communicator: Word) {
        let ([own, blocks], bytes, byte) = (gathered.buffers(), gathered.bytes, ABI.byte);
        let code = match self.form {
            Form::Blocking => {
                host!("Allgather", own, bytes, byte, blocks, bytes, byte, communicator)
            }
            Form::Immediate(_) => {
                let place = out(self.request.insert(0));
                host!("Iallgather", own, bytes, byte, blocks, bytes, byte, communicator, place)
            }
            Form::Persistent(_) => host!("Start", out(self.request.get_or_insert(0))),
        };
        self.outcome = (code != SUCCESS || self.form == Form::Blocking).then_some(code);
    }

    /// The outcome, if it has finished within `patience`. It moves only while MPI is polled, so this does not sleep.
    pub fn wait(&mut self, patience: Duration) -> Option<Result<()>> {
        let mut since = None;
        for polls in 1u32.. {
            let outcome = self.poll();
            if outcome.is_some() || patience.is_zero() {
                return outcome;
            } else if polls % POLLS_BETWEEN_YIELDS == 0 {
                std::thread::yield_now();
                if since.get_or_insert_with(Instant::now).elapsed() >= patience {
                    break;
                }
            }
        }
        None
    }

    fn poll(&mut self) -> Option<Result<()>> {
        if let (None, Some(request)) = (self.outcome, &mut self.request) {
            let mut is_done = 0i32;
            let code = host!("Test", out(request), out(&mut is_done), ABI.no_status);
            self.outcome = (code != SUCCESS || is_done != 0).then_some(code);
        }
        let failure = || error!(RankLost, "MPI cannot reach every rank of the communicator");
        self.outcome.map(|code| if code == SUCCESS { Ok(()) } else { Err(failure()) })
    }
}

impl Drop for OverHost {
    fn drop(&mut self) {
        if let (Form::Persistent(_), Some(request)) = (self.form, &mut self.request) {
            host!("Request_free", out(request));
        }
    }
}
