-- A job store of format 1, with one completed job and one that has finished a window.
BEGIN TRANSACTION;
CREATE TABLE jobs (
    id TEXT PRIMARY KEY, tenant TEXT NOT NULL, status TEXT NOT NULL, task TEXT NOT NULL,
    created_at REAL NOT NULL, due_at REAL NOT NULL, ended_at REAL,
    audio_s REAL NOT NULL, done_audio_s REAL NOT NULL, error TEXT,
    response_format TEXT NOT NULL, wants_words INTEGER NOT NULL, split_channels INTEGER NOT NULL,
    wants_logprobs INTEGER NOT NULL, names_language INTEGER NOT NULL,
    idempotency_key TEXT, digest TEXT,
    callback_url TEXT, callback_status TEXT, callback_attempts INTEGER NOT NULL, callback_at REAL,
    size_bytes INTEGER NOT NULL,
    rank TEXT, spec TEXT  -- only while it is open
);
INSERT INTO "jobs" VALUES('job_18f65b90ba9031d5ee47be98d05d','default','completed','transcribe',1.79872577835085177425e+09,1.79881217834940075874e+09,1.79872577837959551809e+09,1.0,0.0,NULL,'srt',0,0,0,0,NULL,NULL,NULL,NULL,0,NULL,1341,NULL,NULL);
INSERT INTO "jobs" VALUES('job_18f65b90bdfb3c7fdd065eb32a3e','default','running','translate',1.79872577840452623366e+09,1.79881217840331625941e+09,NULL,6.0,3.9,NULL,'json',0,0,0,0,NULL,NULL,NULL,NULL,0,NULL,193421,'001798812178403job_18f65b90bdfb3c7fdd065eb32a3e','{"options":{"attributes":{"task":"translate","language":"de","tenant":"default","request_class":"default"},"prompt":"\u00dcnal","temperature":0.0,"timing":1,"split_channels":false,"allow_damaged":false,"beams":1,"fixes_language":false,"deadline_s":Infinity},"rules":{"skip":"silence","silence_dbfs":-85.0,"speech_margin_db":4.0,"lead_s":0.2,"hangover_s":0.3,"max_pause_s":3.0}}');
CREATE TABLE passages (job TEXT NOT NULL, weights TEXT NOT NULL, passage TEXT NOT NULL);
INSERT INTO "passages" VALUES('job_18f65b90bdfb3c7fdd065eb32a3e','{"name": "fake-whisper", "fingerprint": ""}','{"start":0,"end":62400,"channel":null,"segments":[{"text":" wqnhi mntya vgchk vcege sywny ruavm lnniy yqrxp","start":0,"end":60800,"channel":null,"words":[{"text":" wqnhi","start":0,"end":4800,"token_ids":[7]},{"text":" mntya","start":8000,"end":12800,"token_ids":[7]},{"text":" vgchk","start":16000,"end":20800,"token_ids":[7]},{"text":" vcege","start":24000,"end":28800,"token_ids":[7]},{"text":" sywny","start":32000,"end":36800,"token_ids":[7]},{"text":" ruavm","start":40000,"end":44800,"token_ids":[7]},{"text":" lnniy","start":48000,"end":52800,"token_ids":[7]},{"text":" yqrxp","start":56000,"end":60800,"token_ids":[7]}],"token_ids":[7,7,7,7,7,7,7,7],"window_start":0,"temperature":0.0,"avg_logprob":null,"no_speech_prob":null}],"tokens_by_language":{"de":8},"fixed_language":"de","untranscribed_s":[]}');
CREATE TABLE secrets (tenant TEXT PRIMARY KEY, secret TEXT NOT NULL);
CREATE TABLE transcripts (job TEXT PRIMARY KEY REFERENCES jobs ON DELETE CASCADE, lines TEXT NOT NULL);
INSERT INTO "transcripts" VALUES('job_18f65b90ba9031d5ee47be98d05d','{"segments":[],"duration_s":1.0,"language":"en","warnings":[]}
{"text":" wqnhi mntya","start":0,"end":12800,"channel":null,"words":[{"text":" wqnhi","start":0,"end":4800,"token_ids":[7]},{"text":" mntya","start":8000,"end":12800,"token_ids":[7]}],"token_ids":[7,7],"window_start":0,"temperature":0.0,"avg_logprob":null,"no_speech_prob":null}');
CREATE TABLE usage (
    tenant TEXT PRIMARY KEY, jobs INTEGER DEFAULT 0, open_jobs INTEGER DEFAULT 0, size_bytes INTEGER DEFAULT 0
);
INSERT INTO "usage" VALUES('default',2,1,194762);
CREATE INDEX by_age ON jobs (tenant, id);
CREATE INDEX by_status ON jobs (tenant, status, id);
CREATE INDEX by_rank ON jobs (tenant, rank, audio_s, done_audio_s) WHERE rank IS NOT NULL;
CREATE INDEX by_end ON jobs (ended_at) WHERE ended_at IS NOT NULL;
CREATE INDEX by_callback ON jobs (tenant, callback_at) WHERE callback_at IS NOT NULL;
CREATE UNIQUE INDEX by_key ON jobs (tenant, idempotency_key) WHERE idempotency_key IS NOT NULL;
CREATE INDEX by_job ON passages (job);
CREATE TRIGGER added AFTER INSERT ON jobs BEGIN
    INSERT OR IGNORE INTO usage (tenant) VALUES (new.tenant);
    UPDATE usage SET jobs = jobs + 1, open_jobs = open_jobs + 1, size_bytes = size_bytes + new.size_bytes
    WHERE tenant = new.tenant;
END;
CREATE TRIGGER ended AFTER UPDATE OF ended_at ON jobs BEGIN
    UPDATE usage SET open_jobs = open_jobs - 1, size_bytes = size_bytes - old.size_bytes + new.size_bytes
    WHERE tenant = new.tenant;
    DELETE FROM passages WHERE job = new.id;
END;
CREATE TRIGGER erased AFTER DELETE ON jobs BEGIN
    UPDATE usage SET jobs = jobs - 1, size_bytes = size_bytes - old.size_bytes WHERE tenant = old.tenant;
END;
COMMIT;
PRAGMA user_version = 1;
