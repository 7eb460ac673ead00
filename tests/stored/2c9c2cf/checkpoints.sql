PRAGMA auto_vacuum = 1;
PRAGMA journal_mode = wal;
PRAGMA user_version = 1;
BEGIN;
CREATE TABLE blobs (digest BLOB NOT NULL UNIQUE, size INTEGER NOT NULL, data BLOB NOT NULL);
INSERT INTO blobs VALUES (x'43fd300b7c4d41f7c6c414ea38fc3481242b11fe3145cd8c3b76ff4df66085aa', 14, x'78012b28cacc2bd150ca48cdc957d2e40200266e0475');
INSERT INTO blobs VALUES (x'b80792336156c7b0f7fe02eeef24610d2d52a10d1810397744471d1dc5738180', 15, x'78012b28cacc2bd150ca48cdc9c957d2e402002c3b04e1');
INSERT INTO blobs VALUES (x'680bf46486762efead32e5b1c6c64cbc08aef5104924aabc21320bf8126dca2a', 8, x'7801f3730d57b05530e4020008c501a3');
INSERT INTO blobs VALUES (x'23a858e3d18279e6127636fefcca3cbc94f05f1667dff7a5701a9e5efc425d34', 39, x'78012b482dcacd2c2ececccf2bd64bccc9c92f57b05588564a4a2cced0c84dcc4e55008a692ac5720100246a0d73');
INSERT INTO blobs VALUES (x'01d09d19c2139a46aebfb577780d123d7396e97201bc7ead210a2ebff8239dee', 4, x'7801cbcf49e1020003d6014a');
INSERT INTO blobs VALUES (x'444e0fffbd825e9610ff5b199485707a0c895339ae80c15cc8a8aee41b106fda', 6, x'7801cbcb2f492de6020008b40234');
INSERT INTO blobs VALUES (x'25bc6f78b121a07272cc30e64fcac1bafac8b7fe6c72fdf8526caf15a4c6b7b9', 8, x'78012b28ca2c4b2c49e502000f1e0306');
INSERT INTO blobs VALUES (x'b77d933fde445bf412ac42dd2ad036f6154f99ddebc345b468c86bbe49744fb3', 9, x'78014b4dcec857282acde3020010cd031f');
INSERT INTO blobs VALUES (x'a2b50e40d8d51b9d0a1e0772072d60eb8dc9d0e66f87d118ca668e5a0e3c24ee', 20, x'78012b28cacc2bd150ca48cdc9c957d2e4cacd2f4ae502004aa7069e');
INSERT INTO blobs VALUES (x'568470d013cd12e4f388206520da39ab9a4e4c3c6b95846cbc281abc1ba3c959', 6, x'78014b2c28d02ba80400081f0259');
INSERT INTO blobs VALUES (x'9ccbd3f1b19a1cdfd8d7c6ae48e9e822e2345f5be1a6187b19e41486c6941004', 5, x'7801cb4d4c49e5020005aa01a2');
INSERT INTO blobs VALUES (x'543df89fec85b1c280e5be7bc6a33e31203503cd6edb3084312de4db5a9b436c', 6, x'78012b2fcacf4be7020008e80238');
INSERT INTO blobs VALUES (x'56f6e6304d02d413bb7d5d463ac5cdc58551266dc7269b467fc385815f39b913', 6, x'78014b2acdcc29e102000875022b');
INSERT INTO blobs VALUES (x'8c11aa31eeaf4c5cfc4cfc6ed09c8e4a7f8668b82e96405b496e5fb271fb05db', 7, x'7801535648c94f2ee60200078501f7');
CREATE TABLE manifest (
        tree INTEGER, folder BLOB, name BLOB, stamp BLOB NOT NULL, state BLOB NOT NULL, PRIMARY KEY (tree, folder, name)
    ) WITHOUT ROWID;
INSERT INTO manifest VALUES (204429040, CAST('/tmp/astrid-stored/' AS BLOB), CAST('project' AS BLOB), CAST('' AS BLOB), x'41ed01');
INSERT INTO manifest VALUES (204429040, CAST('/tmp/astrid-stored/project/' AS BLOB), CAST('.astrid' AS BLOB), CAST('' AS BLOB), x'41ed01');
INSERT INTO manifest VALUES (204429040, CAST('/tmp/astrid-stored/project/' AS BLOB), CAST('.git' AS BLOB), CAST('' AS BLOB), x'41ed00');
INSERT INTO manifest VALUES (204429040, CAST('/tmp/astrid-stored/project/' AS BLOB), CAST('app.py' AS BLOB), CAST('2246902 20 1798789257860967616 1798789257860967616' AS BLOB), x'81a401a2b50e40d8d51b9d0a1e0772072d60eb8dc9d0e66f87d118ca668e5a0e3c24ee');
INSERT INTO manifest VALUES (204429040, CAST('/tmp/astrid-stored/project/' AS BLOB), CAST('job.txt' AS BLOB), CAST('' AS BLOB), x'81a40156f6e6304d02d413bb7d5d463ac5cdc58551266dc7269b467fc385815f39b913');
INSERT INTO manifest VALUES (204429040, CAST('/tmp/astrid-stored/project/' AS BLOB), CAST('lib' AS BLOB), CAST('' AS BLOB), x'41ed01');
INSERT INTO manifest VALUES (204429040, CAST('/tmp/astrid-stored/project/' AS BLOB), CAST('link' AS BLOB), CAST('2246896 6 1798789255542356471 1798789255542356471' AS BLOB), x'a1ff01568470d013cd12e4f388206520da39ab9a4e4c3c6b95846cbc281abc1ba3c959');
INSERT INTO manifest VALUES (204429040, CAST('/tmp/astrid-stored/project/' AS BLOB), CAST('out' AS BLOB), CAST('' AS BLOB), x'41ed01');
INSERT INTO manifest VALUES (204429040, CAST('/tmp/astrid-stored/project/' AS BLOB), CAST('private' AS BLOB), CAST('' AS BLOB), x'41c001');
INSERT INTO manifest VALUES (204429040, CAST('/tmp/astrid-stored/project/' AS BLOB), CAST('run.sh' AS BLOB), CAST('2246576 9 1798789253648767354 1798789255578356471' AS BLOB), x'81ed01b77d933fde445bf412ac42dd2ad036f6154f99ddebc345b468c86bbe49744fb3');
INSERT INTO manifest VALUES (204429040, CAST('/tmp/astrid-stored/project/.astrid/' AS BLOB), CAST('config.toml' AS BLOB), CAST('2246569 39 1798789253648347754 1798789253648347754' AS BLOB), x'81a40123a858e3d18279e6127636fefcca3cbc94f05f1667dff7a5701a9e5efc425d34');
INSERT INTO manifest VALUES (204429040, CAST('/tmp/astrid-stored/project/lib/' AS BLOB), CAST('new.py' AS BLOB), CAST('2253015 8 1798789254718356479 1798789254722356479' AS BLOB), x'81a401680bf46486762efead32e5b1c6c64cbc08aef5104924aabc21320bf8126dca2a');
INSERT INTO manifest VALUES (204429040, CAST('/tmp/astrid-stored/project/out/' AS BLOB), CAST('deep' AS BLOB), CAST('' AS BLOB), x'41ed01');
INSERT INTO manifest VALUES (204429040, CAST('/tmp/astrid-stored/project/out/deep/' AS BLOB), CAST('a.txt' AS BLOB), CAST('2253269 5 1798789255538176962 1798789255538176962' AS BLOB), x'81a4019ccbd3f1b19a1cdfd8d7c6ae48e9e822e2345f5be1a6187b19e41486c6941004');
INSERT INTO manifest VALUES (204429040, CAST('/tmp/astrid-stored/project/private/' AS BLOB), CAST('b.txt' AS BLOB), CAST('2246575 8 1798789253648714845 1798789253648714845' AS BLOB), x'81a40125bc6f78b121a07272cc30e64fcac1bafac8b7fe6c72fdf8526caf15a4c6b7b9');
CREATE TABLE steps (
        id INTEGER PRIMARY KEY AUTOINCREMENT, session TEXT NOT NULL, turn INTEGER NOT NULL, call_id TEXT NOT NULL,
        label TEXT NOT NULL, kind TEXT NOT NULL, time REAL NOT NULL, scope BLOB NOT NULL,
        owner TEXT  -- the astrid that has it open
    );
INSERT INTO steps VALUES (1, '91d5220ed36c', 3, 'toolu_b0e64b312c7c2772', 'edit_file app.py', 'edit', 1798789254.679629, CAST('' AS BLOB), NULL);
INSERT INTO steps VALUES (2, '91d5220ed36c', 3, 'toolu_aae9a5655f396f8f', 'write_file lib/new.py', 'edit', 1798789254.716611, CAST('' AS BLOB), NULL);
INSERT INTO steps VALUES (3, '91d5220ed36c', 3, 'toolu_714df7554a5fb171', 'memory remember (project) The walrus owns app.py.', 'edit', 1798789254.7268465, CAST('' AS BLOB), NULL);
INSERT INTO steps VALUES (4, '91d5220ed36c', 13, 'toolu_dfcc59e018b8ac59', 'bash mkdir -p out/deep && echo made > out/deep/a.txt && echo more >> app.py && ln -s app.py link', 'command', 1798789255.512636, CAST('' AS BLOB), NULL);
INSERT INTO steps VALUES (5, '91d5220ed36c', 13, 'toolu_ad19a33ce18ac6fe', 'bash rm notes.txt && rm -r old && chmod 755 run.sh && chmod 700 private', 'command', 1798789255.5713925, CAST('' AS BLOB), NULL);
INSERT INTO steps VALUES (6, '91d5220ed36c', 20, 'toolu_a1285f666c029c12', 'bash echo wrong > app.py && echo wrong > wrong.txt', 'command', 1798789257.3036582, CAST('' AS BLOB), NULL);
INSERT INTO steps VALUES (7, '91d5220ed36c', 20, '', 'rewind', 'restore', 1798789257.8588016, CAST('' AS BLOB), NULL);
INSERT INTO steps VALUES (8, '91d5220ed36c', 26, 'toolu_f597cf3b1b1666bc', 'bash echo built > job.txt', 'command', 1798789258.5317695, CAST('' AS BLOB), NULL);
INSERT INTO steps VALUES (9, '91d5220ed36c', 26, 'toolu_f597cf3b1b1666bc', 'bash echo built > job.txt', 'job', 1798789258.5523047, CAST('' AS BLOB), NULL);
INSERT INTO steps VALUES (10, '91d5220ed36c', 34, 'toolu_7ef6616af4125fc3', 'write_file docs.md', 'edit', 1798789259.3336303, CAST('' AS BLOB), NULL);
CREATE INDEX steps_by_session ON steps (session, turn);
CREATE INDEX open_steps ON steps (owner) WHERE owner IS NOT NULL;
CREATE TABLE changes (
        id INTEGER PRIMARY KEY AUTOINCREMENT, step INTEGER NOT NULL REFERENCES steps ON DELETE CASCADE,
        turn INTEGER NOT NULL, path BLOB NOT NULL, source TEXT NOT NULL, old BLOB, new BLOB,
        intended BLOB,  -- the digest of what an edit is about to write, or empty if it is about to delete
        undone_by INTEGER  -- a rewind's change, which may be undone in its turn
    );
INSERT INTO changes VALUES (1, 1, 3, CAST('/tmp/astrid-stored/project/app.py' AS BLOB), 'edit', x'81a40143fd300b7c4d41f7c6c414ea38fc3481242b11fe3145cd8c3b76ff4df66085aa', x'81a401b80792336156c7b0f7fe02eeef24610d2d52a10d1810397744471d1dc5738180', x'b80792336156c7b0f7fe02eeef24610d2d52a10d1810397744471d1dc5738180', NULL);
INSERT INTO changes VALUES (2, 2, 3, CAST('/tmp/astrid-stored/project/lib' AS BLOB), 'edit', NULL, x'41ed01', NULL, NULL);
INSERT INTO changes VALUES (3, 2, 3, CAST('/tmp/astrid-stored/project/lib/new.py' AS BLOB), 'edit', NULL, x'81a401680bf46486762efead32e5b1c6c64cbc08aef5104924aabc21320bf8126dca2a', x'680bf46486762efead32e5b1c6c64cbc08aef5104924aabc21320bf8126dca2a', NULL);
INSERT INTO changes VALUES (4, 4, 13, CAST('/tmp/astrid-stored/project/app.py' AS BLOB), 'command', x'81a401b80792336156c7b0f7fe02eeef24610d2d52a10d1810397744471d1dc5738180', x'81a401a2b50e40d8d51b9d0a1e0772072d60eb8dc9d0e66f87d118ca668e5a0e3c24ee', NULL, NULL);
INSERT INTO changes VALUES (5, 4, 13, CAST('/tmp/astrid-stored/project/link' AS BLOB), 'command', NULL, x'a1ff01568470d013cd12e4f388206520da39ab9a4e4c3c6b95846cbc281abc1ba3c959', NULL, NULL);
INSERT INTO changes VALUES (6, 4, 13, CAST('/tmp/astrid-stored/project/out' AS BLOB), 'command', NULL, x'41ed01', NULL, NULL);
INSERT INTO changes VALUES (7, 4, 13, CAST('/tmp/astrid-stored/project/out/deep' AS BLOB), 'command', NULL, x'41ed01', NULL, NULL);
INSERT INTO changes VALUES (8, 4, 13, CAST('/tmp/astrid-stored/project/out/deep/a.txt' AS BLOB), 'command', NULL, x'81a4019ccbd3f1b19a1cdfd8d7c6ae48e9e822e2345f5be1a6187b19e41486c6941004', NULL, NULL);
INSERT INTO changes VALUES (9, 5, 13, CAST('/tmp/astrid-stored/project/notes.txt' AS BLOB), 'command', x'81a401444e0fffbd825e9610ff5b199485707a0c895339ae80c15cc8a8aee41b106fda', NULL, NULL, NULL);
INSERT INTO changes VALUES (10, 5, 13, CAST('/tmp/astrid-stored/project/old' AS BLOB), 'command', x'41ed01', NULL, NULL, NULL);
INSERT INTO changes VALUES (11, 5, 13, CAST('/tmp/astrid-stored/project/old/a.txt' AS BLOB), 'command', x'81a40101d09d19c2139a46aebfb577780d123d7396e97201bc7ead210a2ebff8239dee', NULL, NULL, NULL);
INSERT INTO changes VALUES (12, 5, 13, CAST('/tmp/astrid-stored/project/private' AS BLOB), 'command', x'41ed01', x'41c001', NULL, NULL);
INSERT INTO changes VALUES (13, 5, 13, CAST('/tmp/astrid-stored/project/run.sh' AS BLOB), 'command', x'81a401b77d933fde445bf412ac42dd2ad036f6154f99ddebc345b468c86bbe49744fb3', x'81ed01b77d933fde445bf412ac42dd2ad036f6154f99ddebc345b468c86bbe49744fb3', NULL, NULL);
INSERT INTO changes VALUES (14, 6, 20, CAST('/tmp/astrid-stored/project/app.py' AS BLOB), 'command', x'81a401a2b50e40d8d51b9d0a1e0772072d60eb8dc9d0e66f87d118ca668e5a0e3c24ee', x'81a401543df89fec85b1c280e5be7bc6a33e31203503cd6edb3084312de4db5a9b436c', NULL, 16);
INSERT INTO changes VALUES (15, 6, 20, CAST('/tmp/astrid-stored/project/wrong.txt' AS BLOB), 'command', NULL, x'81a401543df89fec85b1c280e5be7bc6a33e31203503cd6edb3084312de4db5a9b436c', NULL, 17);
INSERT INTO changes VALUES (16, 7, 20, CAST('/tmp/astrid-stored/project/app.py' AS BLOB), 'edit', x'81a401543df89fec85b1c280e5be7bc6a33e31203503cd6edb3084312de4db5a9b436c', x'81a401a2b50e40d8d51b9d0a1e0772072d60eb8dc9d0e66f87d118ca668e5a0e3c24ee', NULL, NULL);
INSERT INTO changes VALUES (17, 7, 20, CAST('/tmp/astrid-stored/project/wrong.txt' AS BLOB), 'edit', x'81a401543df89fec85b1c280e5be7bc6a33e31203503cd6edb3084312de4db5a9b436c', NULL, NULL, NULL);
INSERT INTO changes VALUES (18, 8, 26, CAST('/tmp/astrid-stored/project/job.txt' AS BLOB), 'uncertain', NULL, x'81a40156f6e6304d02d413bb7d5d463ac5cdc58551266dc7269b467fc385815f39b913', NULL, NULL);
INSERT INTO changes VALUES (19, 10, 34, CAST('/tmp/astrid-stored/project/docs.md' AS BLOB), 'edit', NULL, x'81a4018c11aa31eeaf4c5cfc4cfc6ed09c8e4a7f8668b82e96405b496e5fb271fb05db', x'8c11aa31eeaf4c5cfc4cfc6ed09c8e4a7f8668b82e96405b496e5fb271fb05db', NULL);
CREATE INDEX changes_by_step ON changes (step);
CREATE TABLE swept(time REAL);
INSERT INTO swept VALUES (1798789254.0);
COMMIT;
