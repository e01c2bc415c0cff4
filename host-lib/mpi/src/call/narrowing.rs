//! Passing a large-count call to an MPI that has none. mpi4py makes such calls wherever their names
//! exist, and this layer has them whatever MPI lies beneath it.

use super::arguments::{Arguments, Shape, Side, Width};
use super::{Form, Name, neighbours};
use crate::host::{self, ABI, Code, SUCCESS, Word, errors, library, out};
use dpucoll_common::{error, lock};
use std::collections::BTreeMap;
use std::sync::{LazyLock, Mutex};

/// The program's array, and the same as `int`s.
type Lists = Vec<(Word, Vec<i32>)>;

/// Calls the function for `int` counts, after mapping each argument.
type WithInts<'a> = dyn Fn(&dyn Fn(Word) -> Word) -> Code + 'a;

static HAS_LARGE_COUNTS: LazyLock<bool> =
    LazyLock::new(|| library::function("Allreduce_c").is_some());
/// By request. MPI may read them until it is done, which is certain once it gives the handle out again.
static IN_USE: Mutex<BTreeMap<Word, Lists>> = Mutex::new(BTreeMap::new());

pub fn pass(
    arguments: &Arguments,
    form: Form,
    communicator: Word,
    host: &dyn Fn() -> Code,
    with_ints: &WithInts<'_>,
) -> Code {
    if matches!(arguments.width, Width::Int) || *HAS_LARGE_COUNTS {
        return host();
    }
    let Some(lists) = narrow(arguments, communicator) else {
        return errors::raise(
            communicator,
            &error!(LimitReached, "this MPI takes no count over 2³¹ - 1"),
        );
    };
    let code = with_ints(&|word| {
        lists
            .iter()
            .find(|list| list.0 == word)
            .map_or(word, |list| list.1.as_ptr().expose_provenance())
    });
    if let (SUCCESS, Some(place)) = (code, form.request()) {
        lock(&IN_USE).insert(place.at(0), lists);
    }
    code
}

/// The sides that count on this rank, each with its number of peers. `None` if MPI will refuse the call.
fn significant(arguments: &Arguments, communicator: Word) -> Option<Vec<(Side, usize)>> {
    let ((rank, mut size), sides) = (host::place(communicator), arguments.sides?);
    let Some(kind) = arguments.name.kind() else {
        return Some(
            sides
                .into_iter()
                .zip(neighbours::of(communicator, rank)?.map(|edges| edges.len()))
                .collect(),
        );
    };
    if !host::is_intercommunicator(communicator) {
        return Some(
            arguments
                .significant(rank, size)
                .ok()?
                .all()
                .map(|side| (side, size as usize))
                .collect(),
        );
    }
    if arguments.name != Name::ReduceScatterv {
        host!("Comm_remote_size", communicator, out(&mut size));
    }
    let root = arguments.root as i32;
    let counts = |side: &Side| match side.1 {
        Shape::Each(_) | Shape::Listed(..) if kind.has_root() => root == ABI.root,
        _ => {
            root >= 0
                || (root == ABI.root && matches!(arguments.name, Name::Broadcast | Name::Reduce))
        }
    };
    Some(sides.into_iter().filter(counts).map(|side| (side, size as usize)).collect())
}

fn narrow(arguments: &Arguments, communicator: Word) -> Option<Lists> {
    let mut arrays = Vec::new();
    for (side, peers) in significant(arguments, communicator).unwrap_or_default() {
        match side.1 {
            Shape::One(count) | Shape::Each(count) => drop(i32::try_from(count as i64).ok()?),
            // Its displacements are addresses in either form.
            Shape::Typed(counts, _) if arguments.name == Name::NeighborAlltoallw => {
                arrays.push((counts, peers))
            }
            Shape::Listed(counts, places) | Shape::Typed(counts, places) => {
                arrays.extend([(counts, peers), (places, peers)])
            }
            Shape::Packed(counts) | Shape::Own(counts) => arrays.push((counts, peers)),
        }
    }
    // One array may serve both sides, of which the longer must be found first.
    arrays.sort_by_key(|(_, peers)| std::cmp::Reverse(*peers));
    let ints = |(array, peers): (Word, usize)| {
        #[allow(unsafe_code)]
        // SAFETY: the program has passed it to MPI, with an entry for each peer.
        let large = unsafe { host::Array::<i64>::new(array, peers) };
        Some((
            array,
            (0..peers).map(|peer| large.get(peer)?.try_into().ok()).collect::<Option<_>>()?,
        ))
    };
    arrays.into_iter().filter(|(array, _)| *array != 0).map(ints).collect()
}
