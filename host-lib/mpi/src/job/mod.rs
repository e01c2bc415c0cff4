//! What this rank knows of its job: the other ranks, their agents, and each communicator.

pub mod communicators;
pub mod lives;
pub mod network;
pub mod tiers;

use crate::call::Reason;
use crate::host::{self, ABI, SUCCESS, Word, array, out};
use dpucoll::node::{MAX_RANKS, Segment, Sharing};
use dpucoll::{Collective, JoinOptions, Request, Result, Session, Team, TeamId};
use dpucoll_common::auth::Key;
use dpucoll_common::launcher::variable;
use dpucoll_common::limits::MAX_ADDRESS_BYTES;
use dpucoll_common::{error, lock, processor};
use network::Network;
use std::sync::{Arc, Mutex, OnceLock};

/// What holds of some rank, and so counts for all.
#[derive(Clone, Copy, Default)]
pub struct Facts {
    pub has_dpu: bool,
    /// An agent on a host has fewer threads than a quarter of that host's cores.
    pub has_small_agent: bool,
    /// MPI can use RDMA, and the agents use TCP.
    pub has_faster_network: bool,
}

pub struct Wishes {
    pub uses_engine: bool,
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
    /// The world's ranks on this node. Each one's place in the segment is its place here.
    neighbours: Vec<u32>,
    segment: Option<Arc<Segment>>,
    /// Whether its communicators are to use the node engine, if all their ranks can.
    pub uses_engine: bool,
    /// With several nodes, a copy of the world on which their leaders send to each other.
    pub bridge: Word,
    pub network: Network,
    /// A communicator of this rank alone, which the program does not know.
    pub private: Word,
}

/// Set if the ranks offload, or report.
pub static JOB: OnceLock<Job> = OnceLock::new();

impl Facts {
    pub fn of(session: &Session) -> Self {
        // Slingshot's cards are not among InfiniBand's.
        let has_rdma = ["/sys/class/infiniband", "/sys/class/cxi"].into_iter().any(|class| {
            std::fs::read_dir(class).is_ok_and(|mut devices| devices.next().is_some())
        });
        Self {
            has_dpu: session.is_remote(),
            has_small_agent: !session.is_remote()
                && 4 * session.welcome().threads < processor::cores_online(),
            has_faster_network: has_rdma && !session.welcome().has_rdma_fabric,
        }
    }
}

/// Every rank of the world calls this, with its own node's `neighbours`.
fn meet(secret: Key, neighbours: &[u32], session: &Session) -> Option<Arc<Segment>> {
    let (own, places) = (host::place(ABI.world).0, neighbours.len() as u32);
    let place = neighbours.binary_search(&own).ok().filter(|_| (2..=MAX_RANKS).contains(&places));
    let secret = secret.derive("node", &neighbours[0].to_le_bytes());
    let mut meeting = place.map(|place| Sharing::new(secret, place as u32, places));
    if places < host::place(ABI.world).1 {
        meeting = meeting.map(|meeting| meeting.with_agent(session.clone()));
    }
    for step in 0..Sharing::STEPS {
        if step > 0 {
            host!("Barrier", ABI.world);
        }
        meeting.iter_mut().for_each(Sharing::step);
    }
    meeting?.segment().cloned()
}

/// Rank 0's.
fn share_id(session: &Session) -> Result<TeamId> {
    let mut id = session.new_team_id()?.to_string().into_bytes();
    id.resize(33 + MAX_ADDRESS_BYTES, b' ');
    host!("Bcast", array(&mut id), id.len(), ABI.byte, 0, ABI.world);
    String::from_utf8_lossy(&id).parse()
}

impl Job {
    /// Every rank calls this. It also returns a barrier that ends once all have reached their agents.
    pub fn new(
        session: Result<Session, Reason>,
        facts: Facts,
        Wishes { uses_engine, reports }: Wishes,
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

        let here = nodes[host::place(ABI.world).0 as usize];
        let neighbours: Vec<_> =
            (0..nodes.len() as u32).filter(|rank| nodes[*rank as usize] == here).collect();
        let (uses_engine, mut segment, mut bridge) = (uses_engine && session.is_ok(), None, 0);
        let agent = match session {
            Ok(session) => {
                let id = share_id(&session)?;
                segment = uses_engine.then(|| meet(id.token, &neighbours, &session)).flatten();
                Ok(Agent::join(session, &id, reports)?)
            }
            Err(reason) => Err(reason),
        };
        let mut network = Network::default();
        let far = nodes.iter().rposition(|node| *node != nodes[0]);
        // Without an agent the job is here for the report, whose advice depends on the network too.
        if let Some(far) = far.filter(|_| uses_engine || agent.is_err()) {
            host!("Comm_dup", ABI.world, out(&mut bridge));
            host!("Comm_set_errhandler", bridge, ABI.errors_return);
            network = Network::measure(bridge, far as u32);
        }
        let formed = match &agent {
            Ok(agent) => Some(agent.root()?.post(Collective::barrier(), ())?),
            Err(_) => None,
        };
        Ok((
            Self {
                agent,
                facts,
                nodes,
                neighbours,
                segment,
                uses_engine,
                bridge,
                network,
                private,
            },
            formed,
        ))
    }

    /// Starts a message on the bridge, to a rank of the world. Returns its request, unless MPI has refused.
    ///
    /// # Safety
    /// The bytes must stay valid until the request has completed.
    #[inline]
    #[allow(unsafe_code)]
    pub unsafe fn send(&self, start: Word, bytes: usize, to: u32, tag: u16) -> Option<Word> {
        let mut request = 0;
        let code = host!("Isend", start, bytes, ABI.byte, to, tag, self.bridge, out(&mut request));
        (code == SUCCESS).then_some(request)
    }

    /// The other end of [`Self::send`].
    ///
    /// # Safety
    /// As there.
    #[inline]
    #[allow(unsafe_code)]
    pub unsafe fn receive(&self, start: Word, room: usize, from: u32, tag: u16) -> Option<Word> {
        let mut request = 0;
        let code = host!("Irecv", start, room, ABI.byte, from, tag, self.bridge, out(&mut request));
        (code == SUCCESS).then_some(request)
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

    fn join(session: Session, id: &TeamId, is_timed: bool) -> Result<Self> {
        let (rank, size) = host::place(ABI.world);
        let options =
            JoinOptions::new(rank, size).name(variable("DPUCOLL_JOB_NAME").unwrap_or("mpi".into()));
        let root = session.join(id, options.keep_to_agent())?;
        let (teams, operations) = session.welcome().limits;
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
