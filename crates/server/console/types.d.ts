// What the server sends for each page. src/console/pages/ makes it.

/** What a page is drawn from. `now` is the leader's clock, like every other time. */
interface View<Page> {
  page: Page;
  now: number;
  leader: string;
  term: number;
  /** The server that the browser talks to. */
  server: string;
  query: Query;
}

type Query = Record<string, string>;
type Child = Node | string | number | null | undefined | false | Child[];

interface Drawn {
  title: string;
  content: Child;
}

interface Slice<Row> {
  rows: Row[];
  offset: number;
  size: number;
  more: boolean;
}

interface Move {
  purpose: string;
  command: string | null;
}

interface Concern {
  label: string;
  subject: string;
  predicate: string;
  cause: string | null;
  since: number | null;
  procedure: string | null;
  waiters: number;
  link: [string, Query] | null;
  moves: Move[];
}

interface Brief {
  id: string;
  summary: string;
  /** The start of its SQL, on one line. */
  sql: string;
  state: string;
  step: string;
  activity: string | null;
  rows: { done: number; total: number } | null;
  attempts: number;
  error: string | null;
  blockedBy: string[];
  waitingFor: string | null;
  requester: string;
  submitted: number;
  since: number;
  finished: number | null;
  childrenDone: number;
  childrenTotal: number;
}

interface Host {
  id: string;
  state: "alive" | "down" | "removed";
}

type Spread = { node: Host; regions: number }[];

interface OverviewPage {
  groups: { kind: string; shown: Concern[]; total: number }[];
  nodes: {
    id: string;
    address: string;
    engine: string;
    alive: boolean;
    drained: boolean;
    regions: number;
    bytes: number | null;
    version: string;
  }[];
  servers: { address: string; alive: boolean; leader: boolean; version: string }[];
  dropped: number;
  tables: number;
  live: Record<string, number>;
  oldest: Brief[];
  jobs: { total: number; stopped: number; worstLag: number | null; unmeasured: number } | null;
  periodMs: number;
  periods: [done: number, other: number][];
}

interface ProceduresPage {
  rows: Brief[];
  next: number | null;
  live: number;
  kept: number;
}

interface ProcedureEvent {
  at: number;
  kind: string;
  step: string;
  detail: string;
}

interface LongText {
  text: string;
  bytes: number;
  cut: boolean;
}

interface ProcedurePage {
  procedure: Brief;
  type: string;
  meaning: string;
  cancellable: string;
  parent: string | null;
  requestId: string | null;
  nextAttempt: number | null;
  blockers: Brief[];
  heldUpBy: Brief | null;
  moves: Move[];
  warnings: string[];
  locks: { key: string; exclusive: boolean }[];
  events: ProcedureEvent[];
  droppedEvents: number;
  children: Slice<{ id: string; summary: string; state: string | null }>;
  regions: Slice<{ id: string; table: string; node: Host }>;
  shards: ShardActivity[];
  sql: LongText | null;
  dump: LongText | null;
  output: LongText | null;
  inFull: string;
}

interface WaitsPage {
  rows: { procedure: Brief; edges: { blocker: string; over: string }[]; undrawn: number }[];
  queued: number;
}

interface TablesPage {
  tables: Slice<{
    name: string;
    version: number;
    columns: number;
    spread: Spread;
    poisoned: boolean;
    bytes: number | null;
  }>;
  total: number;
  dropped: number;
  nodes: string[];
}

type DroppedPage = Slice<{
  name: string;
  keptAs: string;
  at: number;
  until: number;
  bytes: number | null;
  spread: Spread;
  moves: Move[];
}>;

/** A constraint or an index. */
interface Definition {
  name: string;
  definition: string;
  comment: string | null;
}

interface TablePage {
  name: string;
  id: string;
  version: number;
  comment: string | null;
  partition: string;
  physical: string | null;
  primaryKey: string | null;
  jobs: string[];
  concerns: Concern[];
  spread: Spread;
  regions: Slice<{ id: string; node: Host; address: string; location: string; bytes: number | null }>;
  columns: Slice<{
    name: string;
    type: string;
    nullable: boolean;
    default: string | null;
    identity: string | null;
    comment: string | null;
  }>;
  constraints: Slice<Definition>;
  indexes: Slice<Definition>;
  bytes: number | null;
  isDropped: boolean;
}

interface Job {
  name: string;
  kind: string;
  state: string;
  version: number;
  node: string;
  from: string;
  to: string;
  lag: number | null;
  retainedWal: number | null;
  snapshot: { done: number; total: number; rows: number } | null;
}

interface JobPage {
  job: Job;
  concern: Concern | null;
  fragments: { id: number; kind: string; upstream: number[]; job: string; detail: string }[];
  related: Job[];
}

interface ShardActivity {
  shard: string;
  state: string;
  line: number;
  statement: string;
  millis: number;
  blocker: string | null;
  blocks_reads: string[];
  blocks_writes: string[];
  rewrites: string[];
}

interface Fleet {
  name: string;
  states: [state: string, shards: number][];
  newest: string | null;
  seen: number | null;
}

interface Migration {
  version: string;
  file: string;
  state: string;
  at: number;
  by: string;
  procedure: string;
}

interface Shard {
  name: string;
  url: string;
  schema: string | null;
  state: string;
  /** For each charted migration. Null if that is unknown. */
  has: (boolean | null)[];
}

interface FleetPage {
  name: string;
  seen: number | null;
  concerns: Concern[];
  charted: Migration[];
  shards: Slice<Shard>;
  migrations: Slice<Migration>;
}
