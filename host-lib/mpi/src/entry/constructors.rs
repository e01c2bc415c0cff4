//! The calls that make, name and free communicators.

use crate::host::{ABI, Code, Handles, SUCCESS, Word, library};
use crate::job::JOB;
use crate::job::communicators::{self, Communicator};

/// `twin` is a communicator that has the same ranks.
fn adopt(code: Code, made: Handles, twin: Option<Word>) -> Code {
    if let Some(job) = JOB.get().filter(|_| code == SUCCESS)
        && let handle = made.at(0)
        && handle != ABI.no_communicator
    {
        let twin = twin.and_then(|twin| communicators::find(twin).ok());
        communicators::replace(handle, Some(Communicator::agree(job, handle, twin.as_deref())));
    }
    code
}

macro_rules! constructors {
    ($($name:literal($($argument:ident),*; $made:ident))*) => {$(
        wrap!($name, ($($argument,)* $made), |host, made = Handles[$made; 1]| adopt(host(), made, None));
    )*};
}

wrap!("Comm_dup", (parent, made), |host, made = Handles[made; 1]| adopt(host(), made, Some(parent)));
wrap!("Comm_dup_with_info", (parent, info, made), |host, made = Handles[made; 1]| adopt(host(), made, Some(parent)));

constructors! {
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

fn duplicate_later(code: Code, parent: Word, made: Handles) -> Code {
    if code == SUCCESS && JOB.get().is_some() {
        let handle = made.at(0);
        communicators::replace(
            handle,
            Some(communicators::find(parent).map(|parent| parent.channel(handle))),
        );
    }
    code
}

wrap!("Comm_idup", (parent, made, request), |host, place = Handles[made; 1]| duplicate_later(host(), parent, place));
wrap!("Comm_idup_with_info", (parent, info, made, request), |host, place = Handles[made; 1]| {
    // Hints may be ignored, and mpi4py takes this name to mean that MPI has the function.
    let is_missing = library::function("Comm_idup_with_info").is_none();
    duplicate_later(
        if is_missing { host!("Comm_idup", parent, made, request) } else { host() },
        parent,
        place,
    )
});

fn free(place: Handles, host: impl FnOnce() -> Code) -> Code {
    if place.len() == 0 || JOB.get().is_none() {
        return host();
    }
    // It goes first, because another thread may be given the same handle as soon as it is free.
    let handle = place.at(0);
    let forgotten = communicators::replace(handle, None);
    let code = host();
    if code != SUCCESS {
        communicators::replace(handle, forgotten);
    }
    code
}

wrap!("Comm_free", (address), |host, place = Handles[address; 1]| free(place, host));
wrap!("Comm_disconnect", (address), |host, place = Handles[address; 1]| free(place, host));

wrap!("Comm_set_name", (handle, name), |host| {
    let code = host();
    if code == SUCCESS
        && JOB.get().is_some()
        && let Ok(communicator) = communicators::find(handle)
    {
        communicator.rename();
    }
    code
});
