//! What this rank knows of its job: the other ranks, their agents, and each communicator.

pub mod communicators;
pub mod node;

use crate::call::Reason;
use crate::host::{self, ABI, Word, array, out};
use dpucoll::{Collective, JoinOptions, Request, Result, Session, Team};
use dpucoll_common::auth::Key;
use dpucoll_common::launcher::variable;
use dpucoll_common::limits::{MAX_ADDRESS_BYTES, MAX_IN_FLIGHT};
use dpucoll_common::{error, lock};
use node::Node;
use std::sync::{Mutex, OnceLock};

/// What holds of some rank, and so counts for all.
#[derive(Clone, Copy, Default)]
pub struct Facts {
    pub has_dpu: bool,
    /// An agent speaks the first version of the protocol.
    pub has_old_agent: bool,
    /// The heap layer is off, so the agent copies that rank's buffers.
    pub lacks_heap: bool,
    /// MPI can use RDMA, and the agents use TCP.
    pub has_faster_network: bool,
}

pub struct Wishes {
    pub may_share_work: bool,
    pub reports: bool,
}

pub struct Agent {
    pub session: Session,
    /// Of all ranks. No operation runs on it, so no communicator's failure stops another's team forming.
    root: Mutex<Option<Team>>,
    pub most_teams: usize,
    pub most_operations: usize,
    /// The report wants to know how long each operation took there.
    pub is_timed: bool,
}

pub struct Job {
    /// The reason is the same on every rank.
    pub agent: Result<Agent, Reason>,
    pub facts: Facts,
    /// By rank in the world: a number for its agent or, without one, for its machine.
    nodes: Vec<u64>,
    /// Set on all of a node's ranks or on none.
    pub node: Option<Node>,
    /// A communicator of this rank alone, which the program does not know.
    pub private: Word,
}

/// Set if the ranks offload, or report.
pub static JOB: OnceLock<Job> = OnceLock::new();

impl Facts {
    pub fn of(session: &Session) -> Self {
        let has_rdma = std::fs::read_dir("/sys/class/infiniband")
            .is_ok_and(|mut devices| devices.next().is_some());
        Self {
            has_dpu: session.is_remote(),
            has_old_agent: session.welcome().version < 2,
            lacks_heap: dpucoll_common::heap::find().is_none(),
            has_faster_network: has_rdma && !session.welcome().has_rdma_fabric,
        }
    }
}

fn open_node(nodes: &[u64], session: &Session) -> Option<Node> {
    let own = host::place(ABI.world).0 as usize;
    let is_here = |rank: &u32| nodes[*rank as usize] == nodes[own];
    let ranks: Vec<_> = (0..nodes.len() as u32).filter(is_here).collect();
    let (first, mut has_failed) = (ranks[0] as usize, vec![0; nodes.len()]);
    let node = Node::open(ranks, session);
    has_failed[first] = node.is_none().into();
    host::join_bits(ABI.world, &mut has_failed);
    node.filter(|_| has_failed[first] == 0)
}

impl Job {
    /// Every rank calls this. It also returns a barrier that ends once all have reached their agents.
    pub fn new(
        session: Result<Session, Reason>,
        facts: Facts,
        Wishes { may_share_work, reports }: Wishes,
    ) -> Result<(Self, Option<Request<()>>)> {
        let (mut private, mut nodes): (Word, _) =
            (0, vec![0u64; host::place(ABI.world).1 as usize]);
        host!("Comm_dup", ABI.own, out(&mut private));
        let machine = rustix::system::uname();
        let place = session.as_ref().map_or(machine.nodename().to_bytes(), |session| {
            session.welcome().fabric_address.as_bytes()
        });
        let mut own = Key::default().derive("node", place);
        host!("Allgather", out(&mut own), 8, ABI.byte, array(&mut nodes), 8, ABI.byte, ABI.world);

        let may_share = may_share_work && !facts.has_dpu && !facts.has_old_agent;
        let node = session.as_ref().ok().filter(|_| may_share).and_then(|s| open_node(&nodes, s));
        let agent = match session {
            Ok(session) => Ok(Agent::join(session, reports)?),
            Err(reason) => Err(reason),
        };
        let formed = match &agent {
            Ok(agent) => Some(agent.root()?.post(Collective::barrier(), ())?),
            Err(_) => None,
        };
        Ok((Self { agent, facts, nodes, node, private }, formed))
    }

    /// The lowest rank on the same node.
    pub fn first_on_node(&self, rank: u32) -> usize {
        self.nodes.iter().position(|node| Some(node) == self.nodes.get(rank as usize)).unwrap_or(0)
    }
}

impl Agent {
    pub fn root(&self) -> Result<Team> {
        lock(&self.root).clone().ok_or_else(|| error!(InvalidArgument, "MPI has been finalized"))
    }

    /// Returns once the agent has read every post, even those that nobody waits for any more.
    pub fn catch_up(&self) {
        let _ = self.root().and_then(|root| root.last_algorithm());
    }

    /// Otherwise the end of the process would count as a death.
    pub fn leave(&self) {
        lock(&self.root).take();
    }

    fn join(session: Session, is_timed: bool) -> Result<Self> {
        let (rank, size) = host::place(ABI.world);
        let mut id = session.new_team_id()?.to_string().into_bytes();
        id.resize(33 + MAX_ADDRESS_BYTES, b' ');
        host!("Bcast", array(&mut id), id.len(), ABI.byte, 0, ABI.world);
        let options =
            JoinOptions::new(rank, size).name(variable("DPUCOLL_JOB_NAME").unwrap_or("mpi".into()));
        let root = session.join(&String::from_utf8_lossy(&id).parse()?, options)?;
        let (teams, operations) =
            session.welcome().limits.unwrap_or((MAX_IN_FLIGHT as usize, MAX_IN_FLIGHT as usize));
        // Beyond the half that all share, each team may have one operation in flight and one join.
        Ok(Self {
            session,
            root: Mutex::new(Some(root)),
            most_teams: teams.saturating_sub(1).min(operations / 4),
            most_operations: operations / 2,
            is_timed,
        })
    }
}
