//! How one schema differs from another, and a script that makes up what is missing.

use std::collections::{BTreeMap, BTreeSet, btree_map};

use metasrv_catalog::fleet::{SchemaObject, ShardScript, ShardStatement};
use metasrv_types::quote_literal;

use super::look::{Look, Sighting, read_schema};
use crate::limits::MAX_SHARD_DIFFERENCES;
use crate::state::{Fleet, Standing, TermState};

/// How many objects a refusal names.
const NAMED: usize = 5;

/// One thing that is wrong with a shard.
#[derive(Clone, Debug)]
pub struct Difference {
    pub database: String,
    pub shard: String,
    pub standing: Standing,
    pub object: Option<String>,
    pub detail: String,
}

pub(crate) async fn differences(state: &TermState, fleet: &Fleet, look: &Look) -> Vec<Difference> {
    let (mut found, mut known) = (Vec::new(), BTreeMap::new());
    for sighting in look.shards.iter().filter(|sighting| sighting.standing != Standing::Current) {
        let difference = |object, detail| Difference {
            database: fleet.name.clone(),
            shard: sighting.shard.name.clone(),
            standing: sighting.standing.clone(),
            object,
            detail,
        };
        let pair = (&sighting.digest, &sighting.expected);
        let objects = match known.entry(pair) {
            btree_map::Entry::Occupied(entry) => entry.into_mut(),
            btree_map::Entry::Vacant(entry) => entry.insert(differing_objects(state, fleet, look, sighting).await),
        };
        let named = objects.iter().take(MAX_SHARD_DIFFERENCES);
        found.extend(named.map(|(name, how)| difference(Some(name.clone()), format!("{name} {how}"))));
        match objects.len() {
            0 => found.push(difference(None, sighting.detail(fleet))),
            1..=MAX_SHARD_DIFFERENCES => {}
            count => found.push(difference(None, format!("{} more objects differ", count - MAX_SHARD_DIFFERENCES))),
        }
    }
    found
}

/// Why a change is refused, if the fleet has drifted.
pub(super) async fn objection(state: &TermState, fleet: &Fleet, look: &Look) -> Option<String> {
    let sighting = look.first(|standing| *standing == Standing::Drifted)?;
    let objects = summary(&differing_objects(state, fleet, look, sighting).await);
    Some(format!("shard {} has drifted ({objects}): {}", sighting.shard.name, sighting.detail(fleet)))
}

pub(super) fn summary(objects: &[(String, &str)]) -> String {
    let named = objects.iter().take(NAMED).map(|(name, how)| format!("{name} {how}"));
    let more = objects.len().checked_sub(NAMED + 1).map(|more| format!("and {} more", more + 1));
    named.chain(more).collect::<Vec<_>>().join("; ")
}

async fn differing_objects(
    state: &TermState,
    fleet: &Fleet,
    look: &Look,
    of: &Sighting,
) -> Vec<(String, &'static str)> {
    let both = async {
        let expected = of.expected.as_ref()?;
        let expected = match state.objects(fleet.id, expected).await.ok()? {
            Some(objects) => objects,
            None => {
                let model = look.shards.iter().find(|other| other.digest.as_ref() == Some(expected))?;
                read_schema(state, fleet, &model.shard).await.ok()?.1
            }
        };
        Some((expected, read_schema(state, fleet, &of.shard).await.ok()?.1))
    };
    both.await.map(|(expected, found)| compare(&expected, &found)).unwrap_or_default()
}

/// Names only, since a definition may hold a password. A table that is missing stands for its columns and indexes, and a
/// column that differs stands for its table.
pub(super) fn compare(expected: &[SchemaObject], found: &[SchemaObject]) -> Vec<(String, &'static str)> {
    let mut pairs = BTreeMap::<_, [Option<&SchemaObject>; 2]>::new();
    for (side, objects) in [expected, found].into_iter().enumerate() {
        objects.iter().for_each(|object| pairs.entry(&object.name).or_default()[side] = Some(object));
    }
    pairs.retain(|_, [expected, found]| expected.map(|it| &it.definition) != found.map(|it| &it.definition));
    let parent = |pair: &[Option<&SchemaObject>; 2]| pair[0].or(pair[1]).and_then(|object| object.parent.clone());
    let explained: BTreeSet<_> =
        pairs.iter().filter(|(name, _)| name.starts_with("column ")).filter_map(|(_, pair)| parent(pair)).collect();
    let describe = |(name, pair): (&&String, &[Option<&SchemaObject>; 2])| {
        let is_part = parent(pair).and_then(|parent| pairs.get(&parent)).is_some_and(|pair| pair.contains(&None));
        let how = match pair {
            _ if is_part => return None,
            [_, None] => "is missing",
            [None, _] => "is extra",
            _ if explained.contains(*name) => return None,
            _ => "differs",
        };
        Some((name.to_string(), how))
    };
    pairs.iter().filter_map(describe).collect()
}

/// Creates the objects that `after` has and `before` lacks or defines otherwise, for a shard that replays the log.
///
/// It tries them over and over while any succeeds, which finds an order, and passes over those that never do. It drops
/// nothing. Whoever runs it compares the result.
pub(super) fn script_from(before: &[SchemaObject], after: &[SchemaObject]) -> ShardScript {
    let known: BTreeSet<_> = before.iter().map(|object| (&object.name, &object.definition)).collect();
    let mut new: Vec<_> = after.iter().filter(|it| !known.contains(&(&it.name, &it.definition))).collect();
    new.sort_by_key(|object| object.rank);
    let pending: Vec<_> =
        new.iter().filter(|it| !it.definition.is_empty()).map(|it| quote_literal(&it.definition)).collect();
    let body = format!(
        "DECLARE pending text[] := ARRAY[{}]::text[]; failed text[]; one text; home text := quote_ident(current_schema());
         BEGIN
             PERFORM set_config('search_path', home || ', pg_catalog', true), set_config('check_function_bodies', 'off', true);
             LOOP
                 failed := '{{}}';
                 FOREACH one IN ARRAY pending LOOP
                     BEGIN EXECUTE replace(one, '@schema@', home); EXCEPTION WHEN OTHERS THEN failed := failed || one; END;
                 END LOOP;
                 EXIT WHEN cardinality(failed) IN (0, cardinality(pending));
                 pending := failed;
             END LOOP;
         END",
        pending.join(",")
    );
    let (text, shown) = (format!("DO {}", quote_literal(&body)), "the schema that the fleet adopted".to_owned());
    let statement = (!pending.is_empty()).then(|| ShardStatement { line: 1, text, shown, ..ShardStatement::default() });
    ShardScript { statements: statement.into_iter().collect(), ..ShardScript::default() }
}
