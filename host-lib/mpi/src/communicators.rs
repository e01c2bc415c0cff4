//! Each intracommunicator gets its team as it is made, so that no collective has to wait for one.

use crate::abi::{ABI, Code, SUCCESS, Word, out};
use crate::lifecycle::{LAYER, Layer};
use crate::policy::{Mode, Reason};
use crate::{errors, waiting};
use dpucoll::{Collective, Error, JoinOptions, Result, Team};
use dpucoll_common::launcher::variable;
use dpucoll_common::limits::MAX_ADDRESS_BYTES;
use foldhash::HashMap;
use std::sync::{Arc, LazyLock, PoisonError, RwLock};

pub struct Communicator {
    pub handle: Word,
    pub team: Team,
    pub nodes: u32,
}

type Known = Result<Arc<Communicator>, Reason>;

static KNOWN: LazyLock<RwLock<HashMap<Word, Known>>> = LazyLock::new(RwLock::default);

pub fn find(handle: Word) -> Known {
    KNOWN
        .read()
        .unwrap_or_else(PoisonError::into_inner)
        .get(&ABI.handle(handle))
        .cloned()
        .unwrap_or(Err(Reason::Communicator))
}

fn change<T>(action: impl FnOnce(&mut HashMap<Word, Known>) -> T) -> T {
    action(&mut KNOWN.write().unwrap_or_else(PoisonError::into_inner))
}

pub fn forget_all() {
    change(std::mem::take);
}

impl Communicator {
    /// Fails the team, since its other ranks would wait for this one, and tells the program.
    pub fn fail(&self, error: &Error) -> Code {
        let _ = self.team.abort();
        let is_alive = find(self.handle).is_ok_and(|known| std::ptr::eq(&*known, self));
        errors::raise(if is_alive { self.handle } else { ABI.world }, error)
    }
}

/// This rank, and the size.
pub fn place(handle: Word) -> (u32, u32) {
    let (mut rank, mut size) = (0, 0);
    host!("Comm_rank", handle, out(&mut rank));
    host!("Comm_size", handle, out(&mut size));
    (rank, size)
}

/// Every member calls this.
pub fn form(layer: &Layer, handle: Word) -> Result<()> {
    let (rank, size) = place(handle);
    if size == 1 && layer.mode == Mode::Auto {
        change(|known| known.insert(handle, Err(Reason::Alone)));
        return Ok(());
    }
    let mut id = layer.session.new_team_id()?.to_string().into_bytes();
    id.resize(33 + MAX_ADDRESS_BYTES, b' ');
    host!("Bcast", id.as_mut_ptr().expose_provenance(), id.len(), ABI.byte, 0, handle);
    let options =
        JoinOptions::new(rank, size).name(variable("DPUCOLL_JOB_NAME").unwrap_or("mpi".into()));
    let team = layer.session.join(&String::from_utf8_lossy(&id).parse()?, options)?;
    // The broadcast may need this rank to poll before it reaches the others.
    waiting::finish(layer, team.post(Collective::barrier(), ())?, 0)?;
    let communicator = Communicator { handle, nodes: team.nodes()?, team };
    change(|known| known.insert(handle, Ok(Arc::new(communicator))));
    Ok(())
}

/// Whether all its members were started together, and so run this layer.
fn is_within_world(handle: Word) -> bool {
    let (mut groups, mut strangers): ([Word; 3], i32) = Default::default();
    host!("Comm_group", handle, out(&mut groups[0]));
    host!("Comm_group", ABI.world, out(&mut groups[1]));
    host!("Group_difference", groups[0], groups[1], out(&mut groups[2]));
    host!("Group_size", groups[2], out(&mut strangers));
    groups.iter_mut().for_each(|group| _ = host!("Group_free", out(group)));
    strangers == 0
}

fn adopt(code: Code, parent: Word, made: Word) -> Code {
    let Some(layer) = LAYER.get().filter(|_| code == SUCCESS) else { return code };
    let (handle, mut is_inter) = (ABI.handle_at(made, 0), 0i32);
    if handle == ABI.no_communicator {
        return code;
    }
    host!("Comm_test_inter", handle, out(&mut is_inter));
    if is_inter != 0 || !(find(parent).is_ok() || is_within_world(handle)) {
        change(|known| known.remove(&handle));
        return code;
    }
    form(layer, handle).map_or_else(|error| errors::raise(handle, &error), |()| code)
}

macro_rules! constructors {
    ($($name:literal($parent:ident $(, $argument:ident)*; $made:ident))*) => {$(
        wrap!($name, ($parent, $($argument,)* $made), |host| adopt(host(), $parent, $made));
    )*};
}

constructors! {
    "Comm_dup"(parent; made)
    "Comm_dup_with_info"(parent, info; made)
    "Comm_split"(parent, colour, key; made)
    "Comm_split_type"(parent, kind, key, info; made)
    "Comm_create"(parent, group; made)
    "Comm_create_group"(parent, group, tag; made)
    "Comm_create_from_group"(group, tag, info, handler; made)
    "Cart_create"(parent, rank, sizes, periods, reorder; made)
    "Cart_sub"(parent, kept; made)
    "Graph_create"(parent, nodes, index, edges, reorder; made)
    "Dist_graph_create"(parent, count, sources, degrees, targets, weights, info, reorder; made)
    "Dist_graph_create_adjacent"(parent, ins, sources, in_weights, outs, targets, out_weights, info, reorder; made)
    "Intercomm_create"(parent, leader, bridge, other_leader, tag; made)
    "Intercomm_merge"(parent, high; made)
}

/// The new communicator cannot be used yet, so its team comes from its parent's.
fn duplicate_later(parent: Word, made: Word, host: impl FnOnce() -> Code) -> Code {
    let team = find(parent).map(|parent| (parent.team.duplicate(), parent.nodes));
    let code = host();
    if code != SUCCESS || LAYER.get().is_none() {
        return code;
    }
    let handle = ABI.handle_at(made, 0);
    let child = match team {
        Ok((Ok(team), nodes)) => Ok(Arc::new(Communicator { handle, team, nodes })),
        Ok((Err(error), _)) => return errors::raise(parent, &error),
        Err(reason) => Err(reason),
    };
    change(|known| known.insert(handle, child));
    code
}

wrap!("Comm_idup", (parent, made, request), |host| duplicate_later(parent, made, host));
wrap!("Comm_idup_with_info", (parent, info, made, request), |host| {
    // Hints may be ignored, and mpi4py takes this name to mean that MPI has the function.
    let is_missing = crate::abi::function("Comm_idup_with_info").is_none();
    duplicate_later(parent, made, || {
        if is_missing { host!("Comm_idup", parent, made, request) } else { host() }
    })
});

fn free(place: Word, host: impl FnOnce() -> Code) -> Code {
    if place == 0 || LAYER.get().is_none() {
        return host();
    }
    // It goes first, because another thread may be given the same handle as soon as it is free.
    let handle = ABI.handle_at(place, 0);
    let forgotten = change(|known| known.remove(&handle));
    let code = host();
    change(|known| {
        known.extend(forgotten.filter(|_| code != SUCCESS).map(|entry| (handle, entry)))
    });
    code
}

wrap!("Comm_free", (place), |host| free(place, host));
wrap!("Comm_disconnect", (place), |host| free(place, host));
