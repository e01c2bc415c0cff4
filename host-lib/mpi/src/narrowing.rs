//! Passing a large-count call to an MPI that has none. mpi4py makes such calls wherever their names
//! exist, and this layer has them whatever MPI lies beneath it.

use crate::abi::{self, ABI, Code, SUCCESS, Word, load, out};
use crate::arguments::{Arguments, Shape, Width};
use crate::errors;
use crate::offload::Form;
use dpucoll_common::types::Kind;
use dpucoll_common::{error, lock};
use std::collections::BTreeMap;
use std::sync::{LazyLock, Mutex};

/// The program's array, and the same as `int`s.
type Lists = Vec<(Word, Vec<i32>)>;

static HAS_LARGE_COUNTS: LazyLock<bool> = LazyLock::new(|| abi::function("Allreduce_c").is_some());
/// By request. MPI may read them until it is done, which is certain once it gives the handle out again.
static IN_USE: Mutex<BTreeMap<Word, Lists>> = Mutex::new(BTreeMap::new());

#[inline(always)]
pub fn pass(
    arguments: &Arguments,
    form: Form,
    communicator: Word,
    host: impl FnOnce() -> Code,
    with_ints: impl FnOnce(&dyn Fn(Word) -> Word) -> Code,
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
    if let (SUCCESS, Form::Immediate(place) | Form::Persistent(place)) = (code, form) {
        lock(&IN_USE).insert(ABI.handle_at(place, 0), lists);
    }
    code
}

fn narrow(arguments: &Arguments, communicator: Word) -> Option<Lists> {
    let mut arrays = Vec::new();
    for side in arguments.sides.iter().flatten() {
        match side.1 {
            Shape::One(count) | Shape::Each(count) => drop(i32::try_from(count as i64).ok()?),
            Shape::Listed(counts, places) => arrays.extend([counts, places]),
            Shape::Packed(counts) | Shape::Own(counts) => arrays.push(counts),
        }
    }
    let ints = |array: Word| {
        let (mut is_inter, mut size) = (0i32, 0u32);
        host!("Comm_test_inter", communicator, out(&mut is_inter));
        match is_inter != 0 && arguments.kind != Kind::ReduceScatterv {
            true => host!("Comm_remote_size", communicator, out(&mut size)),
            false => host!("Comm_size", communicator, out(&mut size)),
        };
        Some((
            array,
            (0..size as usize)
                .map(|peer| load::<i64>(array, peer).try_into().ok())
                .collect::<Option<_>>()?,
        ))
    };
    arrays.into_iter().filter(|array| *array != 0).map(ints).collect()
}
